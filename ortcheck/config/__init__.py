"""What the user asks for, and the files that they keep it in. Every later release must read those files."""
