"""Attribution graphs: which features led a model to its next token."""
