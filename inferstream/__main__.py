from inferstream.cli import main

main(prog_name="inferstream")
