"""The demos of `leakmeter demo`. Each module defines `run_demo(output_directory, console)`."""
