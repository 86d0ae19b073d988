"""Division and its gradients."""
