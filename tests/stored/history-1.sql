-- A day as version 0.1.0 records it. It never changes: every later version must read it.
PRAGMA application_id = 1397312836;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE findings (
    time_ms INTEGER NOT NULL, kind TEXT NOT NULL, program TEXT NOT NULL, width TEXT NOT NULL, text TEXT NOT NULL
);
INSERT INTO "findings" VALUES(1798903257235,'wide_code','worker','v256','worker (14441) is first seen running 256-bit code, in v256_divide (worker)');
CREATE TABLE host (name TEXT NOT NULL);
INSERT INTO "host" VALUES('alpha');
CREATE TABLE hourly (
    hour INTEGER NOT NULL, program INTEGER NOT NULL,
    cpu_ms INTEGER, samples INTEGER, scalar_ms INTEGER, v128_ms INTEGER, v256_ms INTEGER, v512_ms INTEGER,
    kernel_ms INTEGER, heavy_v256_ms INTEGER, switches INTEGER, ymm_dirty INTEGER, zmm_high INTEGER,
    clock_readings INTEGER, clock_mhz_sum INTEGER,
    amx_ms INTEGER, unknown_ms INTEGER, heavy_v512_ms INTEGER, zmm_dirty INTEGER, amx_tiles INTEGER,
    flagged_ms INTEGER, slowed_ms INTEGER, slowdown_ms INTEGER, inherited_ms INTEGER,
    level0 INTEGER, level1 INTEGER, level2 INTEGER, throttle INTEGER, fp256 INTEGER, fp512 INTEGER, amx_busy INTEGER,
    PRIMARY KEY (hour, program)
) WITHOUT ROWID;
INSERT INTO "hourly" VALUES(1798902000,1,1994,996,493,0,1501,0,2,1501,24,10,NULL,198,638650,0,0,0,NULL,NULL,0,0,0,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE hourly_hot (
    hour INTEGER NOT NULL, program INTEGER NOT NULL, site INTEGER NOT NULL, wide_ms INTEGER NOT NULL, samples INTEGER NOT NULL,
    PRIMARY KEY (hour, program, site)
) WITHOUT ROWID;
INSERT INTO "hourly_hot" VALUES(1798902000,1,1,1501,749);
CREATE TABLE intervals (
    id INTEGER PRIMARY KEY, run INTEGER NOT NULL, time_ms INTEGER NOT NULL, length_ms INTEGER NOT NULL,
    cpus TEXT NOT NULL, lost INTEGER NOT NULL, throttled INTEGER NOT NULL
);
INSERT INTO "intervals" VALUES(1,1,1798903257235,1000,'0-1',0,0);
INSERT INTO "intervals" VALUES(2,1,1798903258235,1000,'0-1',0,0);
CREATE TABLE processes (id INTEGER PRIMARY KEY, program INTEGER NOT NULL, pid INTEGER, start_ns INTEGER);
INSERT INTO "processes" VALUES(1,1,14441,23285888407857);
CREATE TABLE programs (
    id INTEGER PRIMARY KEY, program TEXT NOT NULL, uid INTEGER, user TEXT, cgroup TEXT, unit TEXT, container TEXT,
    kernel_thread INTEGER NOT NULL
);
INSERT INTO "programs" VALUES(1,'worker',0,'root','/system.slice/demo.service','demo.service',NULL,0);
CREATE TABLE rare_usage (
    interval INTEGER NOT NULL, process INTEGER NOT NULL, inherited_from INTEGER,
    amx_ms INTEGER, unknown_ms INTEGER, heavy_v512_ms INTEGER, zmm_dirty INTEGER, amx_tiles INTEGER,
    flagged_ms INTEGER, slowed_ms INTEGER, slowdown_ms INTEGER, inherited_ms INTEGER,
    level0 INTEGER, level1 INTEGER, level2 INTEGER, throttle INTEGER, fp256 INTEGER, fp512 INTEGER, amx_busy INTEGER,
    PRIMARY KEY (interval, process)
) WITHOUT ROWID;
CREATE TABLE runs (
    id INTEGER PRIMARY KEY, boot_id TEXT NOT NULL, version TEXT NOT NULL, cpu_model TEXT NOT NULL,
    widest TEXT NOT NULL, downclocking TEXT NOT NULL, sampler TEXT NOT NULL, rate_hz INTEGER NOT NULL
);
INSERT INTO "runs" VALUES(1,'00000000-0000-0000-0000-000000000000','0.1.0','AMD EPYC','v256','none','cpu-clock',499);
CREATE TABLE sites (id INTEGER PRIMARY KEY, object TEXT, function TEXT, width TEXT NOT NULL, address TEXT, mnemonic TEXT);
INSERT INTO "sites" VALUES(1,'/srv/demo/worker','v256_divide','v256','5e0cd','vdivpd');
CREATE TABLE usage (
    interval INTEGER NOT NULL, process INTEGER NOT NULL, site INTEGER,
    cpu_ms INTEGER, samples INTEGER, scalar_ms INTEGER, v128_ms INTEGER, v256_ms INTEGER, v512_ms INTEGER,
    kernel_ms INTEGER, heavy_v256_ms INTEGER, switches INTEGER, ymm_dirty INTEGER, zmm_high INTEGER,
    clock_readings INTEGER, clock_mhz_sum INTEGER,
    PRIMARY KEY (interval, process)
) WITHOUT ROWID;
INSERT INTO "usage" VALUES(1,1,1,994,497,242,0,752,0,2,752,14,8,NULL,100,322343);
INSERT INTO "usage" VALUES(2,1,1,1000,499,251,0,749,0,0,749,10,2,NULL,98,316307);
CREATE INDEX intervals_by_time ON intervals (time_ms);
CREATE INDEX programs_by_name ON programs (program, cgroup);
CREATE INDEX processes_by_pid ON processes (pid, program);
CREATE INDEX sites_by_function ON sites (function, address);
CREATE VIEW counts AS SELECT
    interval, process, site, inherited_from,
    cpu_ms, samples, scalar_ms, v128_ms, v256_ms, v512_ms, kernel_ms, heavy_v256_ms, switches, ymm_dirty, zmm_high,
    clock_readings, clock_mhz_sum,
    coalesce(amx_ms, 0) AS amx_ms, coalesce(unknown_ms, 0) AS unknown_ms, coalesce(heavy_v512_ms, 0) AS heavy_v512_ms,
    coalesce(zmm_dirty, zmm_high * 0) AS zmm_dirty, amx_tiles,
    coalesce(flagged_ms, 0) AS flagged_ms, coalesce(slowed_ms, 0) AS slowed_ms, coalesce(slowdown_ms, 0) AS slowdown_ms,
    coalesce(inherited_ms, 0) AS inherited_ms, level0, level1, level2, throttle, fp256, fp512, amx_busy
FROM usage LEFT JOIN rare_usage USING (interval, process);
CREATE VIEW activity AS SELECT
    (SELECT name FROM host) AS host, time_ms, length_ms, pid, programs.program AS program, uid, user, cgroup, unit, container,
    object AS hot_object, function AS hot_function, address AS hot_address, mnemonic AS hot_mnemonic, counts.*
FROM intervals CROSS JOIN counts ON counts.interval = intervals.id
JOIN processes ON processes.id = counts.process JOIN programs ON programs.id = processes.program
LEFT JOIN sites ON sites.id = counts.site;
COMMIT;
