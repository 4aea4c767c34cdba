"""The chat template: rendering with it, learning its format from sample chats, and finding the answers."""
