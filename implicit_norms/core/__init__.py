"""Named types, arrays, input checks, flattening, labels and memory limits."""
