"""`quantplan.functional`, function for function, through the ops that autograd and `torch.compile` can see."""
