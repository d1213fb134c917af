from ortcheck.cli import main

main()
