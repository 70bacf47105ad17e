"""Features of earlier events: timelines, the event log, and the `EventFeatures` transformer."""
