# `make install` and `make uninstall`. NCCL's and RCCL's names go into folders of Ferry's own, where no compiler
# or loader looks unasked. The library finds ferryd by its own path, so bin/ and lib/ stay side by side.
PREFIX ?= /usr/local
SYSCONFDIR ?= $(if $(filter /usr /usr/,$(PREFIX)),/etc,$(PREFIX)/etc)
VERSION := $(shell sed -n 's/^.define FERRY_VERSION "\(.*\)"/\1/p' ipc/version.h)
PROTOCOL := $(shell sed -n 's/^.define PROTOCOL_VERSION //p' ipc/version.h)
ROOT = $(DESTDIR)$(PREFIX)

MANUAL := $(wildcard docs/*.* docs/*/*.md docs/*/*.png docs/examples/*.py docs/examples/*.yml docs/examples/device/*)

# Each is SOURCE:TARGET, with the target under the prefix. A source named *.in has its @WORDS@ filled in.
INSTALLED_TEXTS = \
	$(foreach header,$(PUBLIC_HEADERS),$(header):$(header:$(BUILD)/include/%=include/ferry/%)) \
	$(foreach page,$(MANUAL),$(page):$(page:docs/%=share/doc/ferry/%)) \
	scripts/packaging/ferry.pc.in:lib/pkgconfig/ferry.pc \
	scripts/packaging/FerryConfig.cmake:lib/cmake/Ferry/FerryConfig.cmake \
	scripts/packaging/FerryConfigVersion.cmake.in:lib/cmake/Ferry/FerryConfigVersion.cmake \
	scripts/packaging/ferryctl.bash:share/bash-completion/completions/ferryctl \
	docs/man/ferryctl.1.in:share/man/man1/ferryctl.1 \
	docs/man/ferryd.8.in:share/man/man8/ferryd.8 \
	$(foreach unit,ferryd ferryd@,$(foreach kind,socket service, \
		systemd/ferryd.$(kind).in:lib/systemd/system/$(unit).$(kind))) \
	systemd/ferry.sysusers:lib/sysusers.d/ferry.conf
INSTALLED_PROGRAMS = $(filter $(BUILD)/bin/%,$(PRODUCTS)) $(CLIENT_LIBRARIES)
FILL = sed -e 's|@PREFIX@|$(PREFIX)|g; s|@SYSCONFDIR@|$(SYSCONFDIR)|g; s|@VERSION@|$(VERSION)|g'
# ferryd@NAME runs a daemon of another version, kept under /opt/ferry/NAME, at the socket NAME.sock.
FILL_OWN = $(FILL) -e 's|@UNIT@|ferryd|; s|@SOCKET@|ferryd.v$(PROTOCOL)|; s|@COMMAND@|$(PREFIX)/bin/ferryd --system|'
FILL_OTHER = $(FILL) -e 's|@UNIT@|ferryd@%i|; s|@SOCKET@|%i|; s|@COMMAND@|/opt/ferry/%i/bin/ferryd --system --port 28471|'

.PHONY: install install-built uninstall
install: all
	@$(MAKE) --no-print-directory install-built

# Installs the build tree as it stands. install(1) unlinks first, so running jobs keep their files.
install-built:
	@case '$(PREFIX)' in /*) ;; *) echo 'PREFIX must be an absolute path, not $(PREFIX)' >&2; exit 2;; esac
	@set -e; for file in $(INSTALLED_PROGRAMS:$(BUILD)/%=%); do install -D $(BUILD)/$$file '$(ROOT)'/$$file; done
	@set -e; for link in $(CLIENT_LINKS:$(BUILD)/%=%); do cp -Pf $(BUILD)/$$link '$(ROOT)'/$$link; done
	@set -e; for pair in $(INSTALLED_TEXTS); do \
		install -D -m 644 $${pair%:*} '$(ROOT)'/$${pair#*:}; \
		case $$pair in \
		*.in:*@.*) $(FILL_OTHER) -i '$(ROOT)'/$${pair#*:};; \
		*.in:*) $(FILL_OWN) -i '$(ROOT)'/$${pair#*:};; \
		esac; \
	done
	@test -e '$(DESTDIR)$(SYSCONFDIR)/ferry/ferryd.conf' || \
		install -D -m 644 systemd/ferryd.conf '$(DESTDIR)$(SYSCONFDIR)/ferry/ferryd.conf'
	@echo 'Installed Ferry $(VERSION) in $(ROOT)'

# The settings file stays.
uninstall:
	@for pair in $(INSTALLED_TEXTS) $(INSTALLED_PROGRAMS:$(BUILD)/%=%) $(CLIENT_LINKS:$(BUILD)/%=%); do \
		rm -f '$(ROOT)'/$${pair#*:}; \
	done
	@for folder in include/ferry lib/ferry lib/cmake/Ferry share/doc/ferry; do \
		test ! -d '$(ROOT)'/$$folder || find '$(ROOT)'/$$folder -type d -empty -delete; \
	done
