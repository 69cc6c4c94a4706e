"""Running plans: contexts, their working memory, and the path of a call."""
