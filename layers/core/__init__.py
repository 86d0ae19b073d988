"""What every operator shares: argument checks, the choice of route, and the binding to autograd and torch.compile."""
