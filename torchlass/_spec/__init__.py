"""What is built and how a launch is described. Nothing here imports torch."""
