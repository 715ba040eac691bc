"""The fields, operands and candidates that several families share."""
