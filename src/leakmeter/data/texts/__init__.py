"""Text inputs: plain texts, prompts with completions, chats and preference pairs."""
