from launcher.cli import main

main(prog_name="launch")
