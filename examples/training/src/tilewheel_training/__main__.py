from tilewheel_training.finetune import main

raise SystemExit(main())
