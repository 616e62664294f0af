"""State trees, their file format and its migrations, and the model directory."""
