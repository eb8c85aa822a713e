"""A scheduler extender that knows single devices."""
