"""The gpu-backstop command. Each command imports its machinery when it runs, so start-up stays quick."""
