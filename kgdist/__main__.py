from kgdist.cli.main import main

main()
