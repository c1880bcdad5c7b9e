$(BUILD)/tests/abi: $(BUILD)/obj/tests/abi/dump.o | $(CLIENT_LINKS) $(PUBLIC_HEADERS) $(filter %/ferryd,$(PRODUCTS))
$(BUILD)/tests/abi: private SUITE_LIBS = -lstdc++
$(BUILD)/obj/tests/abi/header_test.o: $(BUILD)/stamp/backends
$(BUILD)/obj/tests/abi/header_test.o: private INCLUDES += -DCUDA_INCLUDE='"$(CUDA_INCLUDE)"' -DHIP_INCLUDE='"$(HIP_INCLUDE)"'
$(BUILD)/obj/tests/abi/packaged_test.o $(BUILD)/obj/tests/abi/library_test.o: private INCLUDES += -DSOURCE_TREE='"$(CURDIR)"'
