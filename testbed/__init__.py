"""Small models, made-up data and throwaway projects, which the tests and the benchmarks share."""
