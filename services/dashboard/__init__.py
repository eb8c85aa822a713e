"""A read-only web page of the fleet, over a JSON API."""
