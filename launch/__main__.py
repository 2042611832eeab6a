from dpt_launch.command import main

main()
