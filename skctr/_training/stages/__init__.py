"""The stages that ``fit``, ``partial_fit`` and ``fit_dataset`` share. Each returns a value."""
