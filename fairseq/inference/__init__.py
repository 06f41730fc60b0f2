"""Running loaded models: `Engine` takes token ids, and `Translator` takes text."""
