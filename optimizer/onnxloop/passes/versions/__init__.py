"""A general version of a model, one for its usual inputs, and the test between them."""
