"""From prompts to tokens: requests, the scheduler, and the device's decode steps."""
