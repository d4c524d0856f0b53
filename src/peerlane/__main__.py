from peerlane._cli.app import main

main()
