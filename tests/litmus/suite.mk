$(eval $(call image_suite_rule,litmus))
