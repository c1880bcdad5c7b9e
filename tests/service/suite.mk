$(BUILD)/tests/service: | $(FERRY_TREE) $(CLIENT_LINKS) $(PUBLIC_HEADERS) $(BUILD)/bin/ferry-bench \
	$(BUILD)/helpers/rank $(BUILD)/bench/daemon-scale
$(BUILD)/tests/service: private SUITE_LIBS = $(WITH_LIBFERRY)
$(BUILD)/obj/tests/service/service.o: private INCLUDES += -DSOURCE_TREE='"$(CURDIR)"'

$(BUILD)/helpers/rank: $(call objects,tests/vm/rank.c) | $(LIBFERRY)
	@mkdir -p $(@D)
	$(LINK) -o $@ $< $(WITH_LIBFERRY)
