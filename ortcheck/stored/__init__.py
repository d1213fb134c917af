"""Files that users keep. Every later release must read what an earlier one accepted."""
