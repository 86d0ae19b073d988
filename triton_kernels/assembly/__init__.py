"""One kernel for all data movement: it writes outputs from strided pieces of other tensors."""
