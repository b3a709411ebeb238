from worker.cli.pause import make_command

command = make_command("resume", "Choose a paused arm again.")
