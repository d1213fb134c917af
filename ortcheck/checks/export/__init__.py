"""Why a model fails with no optimizer at work."""
