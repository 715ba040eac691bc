"""What every op shares: schemas, operands, binding, selection, `Plan`, and the definition of an op."""
