"""Small programs on other people's frameworks, and the test that runs them. `.ci/frameworks` starts it."""
