"""The health policy: rules as data, and a pure function over them."""
