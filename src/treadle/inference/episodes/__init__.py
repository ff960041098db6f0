"""Episodes: chats of many turns between a model and the user's tools, environment or agent."""
