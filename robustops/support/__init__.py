"""What every layer may use. Nothing here knows of a loss, an average or a trainer."""
