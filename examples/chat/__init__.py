"""What the Flask and Django chats share: the agent, the page, and a folder for their files."""
