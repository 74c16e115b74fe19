"""Web services: middleware that makes a run of each request, and the server that sends one such request again."""
