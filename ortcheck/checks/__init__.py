"""The checks that ortcheck runs on a model. Each subpackage holds one check, with its algorithm and its messages."""
