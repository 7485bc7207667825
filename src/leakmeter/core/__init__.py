"""What all threats share: configs, attack declarations, the runner, base results and the gate."""
