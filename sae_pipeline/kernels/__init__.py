"""Sparse operations: one interface (`portable.Portable`), faster back ends, and autograd on top (`ops`)."""
