"""The only long-lived user of the driver: discovery, health, readings and CDI specs."""
