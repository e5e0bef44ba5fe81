from distgrow.cli import main

main()
