"""What is shown to be exact: model types with their adapters, and peft methods."""
