from launch.command import main

main()
