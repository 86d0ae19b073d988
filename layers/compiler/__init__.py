"""The `torch.compile` backends: one pass that puts tilegrad's operators into the graph that Dynamo captured."""
