"""The backend protocol, and the only code that knows a vendor."""
