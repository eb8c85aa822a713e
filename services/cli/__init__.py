"""The `microgpu` command. Commands import what they need when run, to keep `--help` fast."""
