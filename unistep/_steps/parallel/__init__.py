"""What a step does when other processes make it too."""
