-- slurmfit's hook in slurmctld. It describes each job to `sfit serve` and applies the answer.
-- It holds no policy, and whatever goes wrong in it, the job goes in as written.
--
-- A site's own script belongs beside this one, as job_submit.site.lua. It runs first, and its
-- decision holds, except for slurmfit's own holder jobs, reruns and raised time limits.
-- This is one file because Slurm reloads only this one, and only when it changes. Parts beside it
-- could be missing, or of another release.
-- Works with Lua 5.1 to 5.4. docs/design/formats.md has the messages.

local SOCKET = "/run/slurmfit/submit.sock"
local CONFIG = [[/etc/slurmfit/slurmfit.toml]]
-- slurmctld holds its locks while we wait for the service, so these limits are short.
local DEADLINE_S = 0.1
local SLOW_S, SLOW_IN_A_ROW = DEADLINE_S / 4, 5
local FIRST_PAUSE_S, LONGEST_PAUSE_S = 2, 30
local MAX_TEXT_BYTES = 65536
-- For AdminComment, which we share with other tools.
local MAX_COMMENT_BYTES = 800

local TOKEN = "sfit1:[%w_=,]+"
local NO_VAL16, NO_VAL, INFINITE = 65534, 4294967294, 4294967295
local PENDING, RUNNING, COMPLETING = 0, 1, 0x8000
local ROOT, HOLDERS_PARTITION = 0, "slurmfit"

-- The site's own script -------------------------------------------------------------------------

local site_path = debug.getinfo(1, "S").source:match("^@(.*)%.lua$") .. ".site.lua"
local site, site_text = {}, nil

-- The site's script shares its globals with the files that it loads, and any of those may define or
-- call a hook. So it runs in the real globals, with its hooks in place of ours meanwhile.
local function as_site(action, ...)
    local our_submit, our_modify = slurm_job_submit, slurm_job_modify
    slurm_job_submit, slurm_job_modify = site.slurm_job_submit, site.slurm_job_modify
    local done, result = pcall(action, ...)
    if done then site.slurm_job_submit, site.slurm_job_modify = slurm_job_submit, slurm_job_modify end
    slurm_job_submit, slurm_job_modify = our_submit, our_modify
    if not done then error(result, 0) end
    return result
end

local function load_site()
    as_site(assert(loadfile(site_path)))
end

local function site_changed()
    local file = io.open(site_path, "rb")
    if not file then return false end
    local before = site_text
    site_text = file:read("*a")
    file:close()
    return site_text ~= before
end

-- As Slurm treats job_submit.lua: an edit counts at once, and a broken edit leaves the last good one.
local function ask_site(hook, ...)
    if site_changed() then
        local loaded, problem = pcall(load_site)
        if not loaded then slurm.log_error("slurmfit: %s", tostring(problem)) end
    end
    if not site[hook] then return slurm.SUCCESS end
    return tonumber((as_site(site[hook], ...))) or slurm.SUCCESS
end

if site_changed() then load_site() end

-- Talking to the service ------------------------------------------------------------------------

local paused_until, pause_s, slow_answers = 0, FIRST_PAUSE_S, 0

-- Lua copies and later collects each string that is made, so a script is joined only once.
local function encode(fields)
    local parts, count, length = {""}, 1, 0
    for key, value in pairs(fields) do
        if type(value) ~= "string" then
            value = type(value) == "number" and string.format("%.0f", value) or tostring(value)
        end
        parts[count + 1], parts[count + 2], parts[count + 3], parts[count + 4] = key, "\0", value, "\0"
        count, length = count + 4, length + #key + #value + 2
    end
    parts[1] = string.format("sfit1 %09d\n", length)
    return table.concat(parts)
end

local function exchange(describe, deadline)
    local clock = require("socket").gettime
    local connection = assert(require("socket.unix")())
    local function in_time(method, argument)
        connection:settimeout(math.max(deadline - clock(), 0), "t")
        return connection[method](connection, argument)
    end
    -- Connecting first lets the service wake while we describe the job.
    local done, answer = pcall(function()
        return in_time("connect", SOCKET) and in_time("send", encode(describe()))
            and in_time("receive", "*l")
    end)
    connection:close()
    if not done then error(answer, 0) end
    return answer
end

-- The circuit breaker: a service that hangs or is slow is skipped, for longer each time.
local function ask_service(describe)
    local clock = require("socket").gettime
    local began = clock()
    if began < paused_until and paused_until - began <= LONGEST_PAUSE_S then return nil end
    local answer = exchange(describe, began + DEADLINE_S)
    local took = clock() - began
    slow_answers = took > SLOW_S and slow_answers + 1 or 0
    if slow_answers == 0 then
        pause_s = FIRST_PAUSE_S
    elseif not answer or slow_answers >= SLOW_IN_A_ROW then
        slurm.log_info("slurmfit: sfit serve is slow; jobs go in as written for %s s", pause_s)
        paused_until, pause_s = clock() + pause_s, math.min(2 * pause_s, LONGEST_PAUSE_S)
    end
    return answer
end

local function tell_service(event, job, fields)
    return ask_service(function()
        fields.event, fields.job_id = event, job.job_id
        fields.array_job_id, fields.array_task_id = job.array_job_id, job.array_task_id
        return fields
    end)
end

local last_complaint
local function guarded(action, ...)
    local done, result = pcall(action, ...)
    if done then return result end
    if result ~= last_complaint then slurm.log_error("slurmfit: %s", tostring(result)) end
    last_complaint = result
end

-- Submission ------------------------------------------------------------------------------------

local JOB_FIELDS = {
    "account", "array_inx", "cpus_per_task", "cpus_per_tres", "cron_job", "default_account",
    "default_qos", "exc_nodes", "features", "het_job_offset", "max_nodes", "mem_per_tres",
    "min_cpus", "min_mem_per_cpu", "min_mem_per_node", "min_nodes", "name", "ntasks_per_node",
    "num_tasks", "partition", "pn_min_cpus", "qos", "req_nodes", "requeue", "reservation", "shared",
    "time_limit", "user_id", "work_dir",
}
local GRES_FIELDS = {"tres_per_job", "tres_per_node", "tres_per_socket", "tres_per_task"}
-- These matter only to a job that asks for GPUs.
local GPU_FIELDS = {
    "batch_features", "contiguous", "core_spec", "cores_per_socket", "ntasks_per_core",
    "ntasks_per_socket", "ntasks_per_tres", "pn_min_tmp_disk", "sockets_per_node", "std_err",
    "std_out", "threads_per_core", "tres_bind", "tres_freq",
}
local GPU_PARTITION_FIELDS = {"default_time", "max_time"}
local PARTITION_FIELDS = {
    "def_mem_per_cpu", "def_mem_per_node", "max_mem_per_cpu", "max_mem_per_node", "max_share",
}
local VARIABLES = {
    "SFIT", "SLURM_SFIT", "SLURM_SFIT_DEADLINE", "SLURM_SFIT_INPUT", "SLURM_SFIT_MEM_UPDATE",
    "SLURM_SFIT_PREDICT", "SLURM_SFIT_STAGE", "SLURM_SFIT_TERMINAL",
}

local function default_partition(partitions)
    for name, partition in pairs(partitions) do
        if partition.flag_default == 1 then return name end
    end
end

local function copy(keys, from, fields, suffix)
    local any = false
    for _, key in ipairs(from and keys or {}) do
        local value = from[key]
        if value ~= nil and value ~= NO_VAL then fields[key .. suffix], any = value, true end
    end
    return any
end

-- The text of the files that the script calls. It is for the service alone, so it must be gone
-- before Slurm saves the job's environment. Lua can empty a variable, and the node removes it.
local function take_called(job)
    local environment = job.script and job.environment
    local called = environment and environment.SLURM_SFIT_CALLED
    if called then environment.SLURM_SFIT_CALLED = "" end
    return called and #called <= MAX_TEXT_BYTES and called or nil
end

local function describe_job(job, partitions, own_requeue, called)
    local fields = {event = "submit", called = called}
    copy(JOB_FIELDS, job, fields, "")
    local has_gres = copy(GRES_FIELDS, job, fields, "")
    if has_gres then copy(GPU_FIELDS, job, fields, "") end
    -- A --requeue that the site's script has added is not the owner's consent to a rerun.
    if fields.requeue == 1 and own_requeue ~= 1 then fields.requeue = nil end
    -- Slurm picks a reservation's partition only after this hook.
    if not (fields.partition or fields.reservation) then
        fields.partition = default_partition(partitions)
    end
    for name in (fields.partition or ""):gmatch("[^,]+") do
        copy(PARTITION_FIELDS, partitions[name], fields, ":" .. name)
        if has_gres then copy(GPU_PARTITION_FIELDS, partitions[name], fields, ":" .. name) end
    end
    local script = job.script
    if script then
        local environment, argv = job.environment, job.argv or {}
        for _, name in ipairs(VARIABLES) do fields[name] = environment[name] end
        fields.script, fields.path, fields.arguments = script, argv[0], table.concat(argv, " ")
    end
    for key, value in pairs(fields) do
        if type(value) == "string" and #value > MAX_TEXT_BYTES then
            fields[key] = ""
            script = false
        end
    end
    fields.oversized = script == false
    return fields
end

local function with_token(comment, token)
    return (comment or "") == "" and token or comment .. " " .. token
end

local function value_in(token, key)
    return token:match("[:,]" .. key .. "=([%w_]+)")
end

local MEMORY_FIELD = {node = "min_mem_per_node", cpu = "min_mem_per_cpu", gpu = "mem_per_tres"}

-- In MB. Memory per GPU is text: `gres:gpu:4000` or `gres:gpu:a100:4000` on 22.05, `gres/gpu:4000` later.
local function memory_of(job, field)
    local size = job[field]
    return type(size) == "string" and tonumber(size:match("^gres[:/]gpu[^,]*[:=](%d+)$")) or size
end

local function spelled_for(job, field, digits)
    return field == "mem_per_tres" and job[field]:gsub("%d+$", digits) or tonumber(digits)
end

local function names_memory(job)
    return job.min_mem_per_node or job.min_mem_per_cpu or job.mem_per_tres
end

-- The field and the size that a token asks for, if it fits this job. A bad one raises an error.
local function edit_in(token, state, job)
    if state == "left" or state == "open" then return end
    local field, digits = MEMORY_FIELD[value_in(token, "per")], value_in(token, "given")
    local asked, given = tonumber(value_in(token, "asked")), tonumber(digits)
    assert(field and asked and given and given > 0 and given < NO_VAL
        and (memory_of(job, field) == asked or not names_memory(job))
        and state == (given < asked and "cut" or "raised"), "an answer does not fit its job")
    return field, spelled_for(job, field, digits)
end

local function from_hex(digits)
    return (digits:gsub("..", function(pair) return string.char(tonumber(pair, 16)) end))
end

-- The fields that a move to another GPU changes. One that does not fit the job raises an error.
local function move_in(token, excluded, job)
    local edits = {time_limit = tonumber(value_in(token, "stretched"))}
    for per, was, put in token:gmatch(",g(%l+)=(%x*)_(%x*)") do
        assert((job["tres_per_" .. per] or "") == from_hex(was), "a move does not fit its job")
        edits["tres_per_" .. per] = from_hex(put)
    end
    edits.exc_nodes = excluded ~= "" and excluded or nil
    return edits
end

-- sbatch has left the request in the environment, from which srun would ask for the old type.
local function forget_gpu_type(environment)
    for _, name in ipairs({"SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK"}) do
        if environment[name] then environment[name] = environment[name]:match("(%d+)$") or "1" end
    end
    local per_task = environment.SLURM_TRES_PER_TASK
    if per_task then
        environment.SLURM_TRES_PER_TASK = per_task:gsub("gpu:[^:=,]+([:=]%d+)", "gpu%1")
    end
end

local function size_job(job, partitions, own_requeue, called)
    local answer = ask_service(function() return describe_job(job, partitions, own_requeue, called) end)
    local token, plan, excluded, advice =
        (answer or ""):match("^(" .. TOKEN .. ")([^%s|]*)|?([%w.,_-]*) (.*)%.$")
    if not token or not (plan == "" or plan:match("^;[%w%%&=_.~+-]+$")) then return end
    local state = value_in(token, "state")
    local field, size = edit_in(token, state, job)
    local move = value_in(token, "moved") and move_in(token, excluded, job)
    if plan ~= "" then job.environment.SLURM_SFIT_PLAN = plan:sub(2) end
    -- A hint for the plugin, which then waits for slurmctld to say whether the job is cut.
    if state == "open" or state == "cut" then
        job.environment.SLURM_SFIT_SIZED = value_in(token, "asked")
    end
    -- The token goes first: a job may have a token and no cut, never a cut and no token.
    job.admin_comment = with_token(job.admin_comment, token)
    if field then job[field] = size end
    if move then
        forget_gpu_type(job.environment)
        for key, value in pairs(move) do job[key] = value end
    end
    if advice ~= "" then slurm.log_user("%s", advice) end
end

-- A job that COMPLETED has saved its files, and `after` does not wait for an end.
local function may_name_a_stopped_job(dependency)
    for kind in dependency:lower():gmatch("([^,?:]+)[^,?]*") do
        if kind ~= "afterok" and kind ~= "aftercorr" and kind ~= "after" and kind ~= "0" then return true end
    end
end

-- Staging needs this key. It is our guess while the service gives no answer.
local function config_has_tiers()
    local file = io.open(CONFIG, "rb")
    if not file then return false end
    local text = "\n" .. file:read("*a")
    file:close()
    return text:gsub("\n[ \t]*#[^\n]*", ""):find("tiers", 1, true)
end

-- Only sbatch tells a job of its dependency. slurmrestd, a library or the site's script may set one too.
local function pass_on_dependency(job)
    local dependency = job.script and job.dependency
    if dependency and dependency ~= job.environment.SLURM_JOB_DEPENDENCY then
        job.environment.SLURM_SFIT_AFTER = dependency:sub(1, MAX_TEXT_BYTES)
    end
end

local function are_nested(one, other)
    one, other = (one .. "/"):gsub("//$", "/"), (other .. "/"):gsub("//$", "/")
    return one:sub(1, #other) == other:sub(1, #one)
end

-- A job that is submitted after a scancel, in the same place, may use the cancelled one's files. So
-- it waits for its user's stopped jobs to be saved, as one whose updated dependency is unknown does.
local function follow_stopped_jobs(job)
    local file = job.script and io.open(("%s.unsaved/user-%d"):format(SOCKET, job.user_id), "rb")
    if not file then return end
    local ids = file:read(MAX_TEXT_BYTES) or ""
    file:close()
    for id in ids:gmatch("(%d+)\n") do
        local other = slurm.jobs[id]
        if other and math.floor(other.job_state / COMPLETING) % 2 == 1
            and are_nested(job.work_dir, other.work_dir) then
            local variables = job.environment
            variables.SLURM_SFIT_AFTER = "updated," .. (variables.SLURM_SFIT_AFTER or job.dependency or "")
            return
        end
    end
end

-- srun and salloc know only their own --dependency, and we cannot give them a variable. So they read
-- the site's in AdminComment. With no colon, it cannot pass for a token.
local function note_sites_dependency(job, own)
    local dependency = not job.script and job.dependency ~= own and job.dependency
    if dependency and may_name_a_stopped_job(dependency) and config_has_tiers() then
        local text = dependency:sub(1, MAX_COMMENT_BYTES):gsub("[:%s]", "/")
        job.admin_comment = with_token(job.admin_comment, "sfit-after=" .. text)
    end
end

function slurm_job_submit(job, partitions, uid)
    local called = guarded(take_called, job)
    if uid == ROOT and job.partition == HOLDERS_PARTITION then return slurm.SUCCESS end
    local own_requeue, own_dependency = job.requeue, job.dependency
    local verdict = ask_site("slurm_job_submit", job, partitions, uid)
    if verdict ~= slurm.SUCCESS then return verdict end
    guarded(note_sites_dependency, job, own_dependency)
    guarded(size_job, job, partitions, own_requeue, called)
    guarded(pass_on_dependency, job)
    guarded(follow_stopped_jobs, job)
    return slurm.SUCCESS
end

-- Updates ---------------------------------------------------------------------------------------

local SHAPE_FIELDS = {
    "cpus_per_task", "max_nodes", "min_cpus", "min_nodes", "ntasks_per_node", "num_tasks",
    "partition", "pn_min_cpus",
    -- These decide which nodes and limits the request has to fit.
    "account", "exc_nodes", "features", "qos", "req_nodes", "reservation", "tres_per_job",
    "tres_per_node", "tres_per_task",
}

local function last_token(comment)
    local found
    for token in (comment or ""):gmatch(TOKEN) do found = token end
    return found
end

local function changes_shape(update)
    for _, key in ipairs(SHAPE_FIELDS) do
        local value = update[key]
        if value and value ~= NO_VAL16 and value ~= NO_VAL then return true end
    end
    return false
end

-- Under slurmctld's write lock, this makes re-sizing a compare-and-swap. Without it, Slurm would
-- store the new token on a job that had just started, or whose user had just chosen a size.
local function is_as_we_left_it(job, token)
    local state = value_in(token, "state")
    local size = memory_of(job, MEMORY_FIELD[value_in(token, "per") or "node"])
    -- The high bits are flags, such as the one that a record has until accounting has heard of it.
    return job.job_state % 256 == PENDING and (state == "open" or state == "cut")
        and size == tonumber(value_in(token, "given"))
end

local function tells_of_rescue(token)
    local state = value_in(token, "state")
    return state == "oom" or state == "rescued"
end

local function is_stale(update, job)
    local old, new = last_token(job.admin_comment), last_token(update.admin_comment)
    if not (old and new) then return false end
    -- Only the token says that the job's hold is ours to release.
    if tells_of_rescue(old) then return not tells_of_rescue(new) end
    local state = names_memory(update) and value_in(new, "state")
    return (state == "open" or state == "cut") and not is_as_we_left_it(job, old)
end

-- Slurm 22.05 takes memory per GPU only along with the GPUs, and only if it names their type.
local function repeat_gpus_on_22_05(update, job)
    if not update.mem_per_tres:match("^gres:") then return end
    for _, key in ipairs(GRES_FIELDS) do
        local gpus = update[key] or job[key]
        if gpus then update[key] = gpus end
        local kind = gpus and (gpus .. ","):match("gres:gpu:(%d*[^%d:,][^:,]*)")
        if kind then update.mem_per_tres = "gres:gpu:" .. kind .. update.mem_per_tres:match(":%d+$") end
    end
end

-- Restores the request in the user's own update, so that Slurm checks the update against it. The
-- token stays, since Slurm would store a new one even if it refused the rest.
local function undo_cut(update, job, token)
    if value_in(token, "state") == "cut" and is_as_we_left_it(job, token) then
        local field = MEMORY_FIELD[value_in(token, "per")]
        update[field] = spelled_for(job, field, value_in(token, "asked"))
        if field == "mem_per_tres" then repeat_gpus_on_22_05(update, job) end
    end
end

-- An array's tasks share one update, so a task must not be given the token of the one before it.
local amended = {expires = 0}
local function as_it_was_sent(update, job)
    if names_memory(update) then return end
    local is_next_task = job.array_job_id == amended.array and job.job_id ~= amended.job
    local is_same_update = update.admin_comment == amended.comment and os.time() <= amended.expires
    if is_next_task and is_same_update then update.admin_comment = amended.sent end
end

-- Adds our token back when another tool replaces the whole AdminComment.
local function keep_token(update, job, token)
    local sent = update.admin_comment
    update.admin_comment = with_token(sent, token)
    amended = {sent = sent, comment = update.admin_comment, job = job.job_id,
               array = job.array_job_id, expires = os.time() + 1}
end

local function may_need_rerun(token)
    return value_in(token, "moved") or not value_in(token, "grow")
end

-- A job is marked just before its requeue, which wipes its priority and its times.
local function keep_place_in_queue(update, job, token)
    if job.priority == 0 or value_in(token, "prio") then return end
    local kept = string.format("%s,prio=%.0f,began=%.0f", token, job.priority, job.start_time)
    update.admin_comment = update.admin_comment:gsub(token, kept)
end

local function follow_update(update, job)
    local old, new = last_token(job.admin_comment), last_token(update.admin_comment)
    if not old then return end
    if update.admin_comment and not new then keep_token(update, job, old) end
    local event
    if new then
        event = value_in(new, "state") == "oom" and "oom"
        if event then keep_place_in_queue(update, job, new) end
    elseif names_memory(update) then
        event = "sized"
    elseif changes_shape(update) or (update.requeue == 0 and may_need_rerun(old)) then
        event = "reshaped"
        -- An array's tasks share one update, and those that run would refuse a size in it.
        if changes_shape(update) or job.array_job_id == 0 then undo_cut(update, job, old) end
    end
    if event then tell_service(event, job, {token = new or old}) end
end

-- Only an admin's AdminComment gets this far. A release has none, so it counts as ours only if it
-- comes from the user who last restored a job.
local restorer
local function is_rescue(update, job, uid)
    local old, new = last_token(job.admin_comment), last_token(update.admin_comment)
    if not old then return false end
    if not new then
        if uid ~= restorer or update.priority ~= INFINITE then return false end
        local is_release = value_in(old, "state") == "rescued"
        -- Two sweeps may both release it, and Slurm would take the second for a reset of its Nice.
        if is_release and job.priority ~= 0 then update.priority = NO_VAL end
        return is_release
    end
    if value_in(new, "state") == "rescued" then restorer = uid end
    return tells_of_rescue(new)
end

-- A node adds a cut job's wait for memory to its time limit, or allows the job to be requeued.
local function is_for_growth(update, job, uid)
    local token = uid == ROOT and job.job_state % 256 == RUNNING and last_token(job.admin_comment)
    local state = token and value_in(token, "state")
    return (state == "cut" or state == "oom") and not changes_shape(update)
        and (update.time_limit ~= NO_VAL or update.requeue == 1)
end

local function must_be_marked(update, job, uid)
    local dependency = (update.dependency or ""):sub(1, MAX_TEXT_BYTES)
    if job.job_state % 256 ~= PENDING or not may_name_a_stopped_job(dependency) then return false end
    local answer = tell_service("dependency", job, {dependency = dependency, sender = uid, user_id = job.user_id})
    return answer == "mark" or not answer and config_has_tiers()
end

-- Slurm tells no node of a dependency that an update sets. So the service remembers it, and the job
-- gets a mark that makes its node ask: a DelayBoot of whole minutes and one second. AdminComment will
-- not do, since an array's tasks share one update, and Slurm refuses a user's update that has one.
local function mark_dependent(update, job, uid)
    local is_marked, delay = job.delay_boot % 60 == 1, update.delay_boot
    local must_mark = must_be_marked(update, job, uid)
    if delay == NO_VAL then delay = must_mark and job.delay_boot end
    if delay and (must_mark or is_marked) then update.delay_boot = delay + (1 - delay) % 60 end
end

function slurm_job_modify(update, job, partitions, uid)
    if uid == ROOT and job.partition == HOLDERS_PARTITION then return slurm.SUCCESS end
    guarded(as_it_was_sent, update, job)
    -- The site accepted this request at submit. To refuse it now would leave the job held for good.
    if not (guarded(is_rescue, update, job, uid) or guarded(is_for_growth, update, job, uid)) then
        local verdict = ask_site("slurm_job_modify", update, job, partitions, uid)
        if verdict ~= slurm.SUCCESS then return verdict end
    end
    if guarded(is_stale, update, job) then return slurm.ERROR end
    guarded(follow_update, update, job)
    guarded(mark_dependent, update, job, uid)
    return slurm.SUCCESS
end

return slurm.SUCCESS
